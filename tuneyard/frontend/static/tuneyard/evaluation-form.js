// The form for a new evaluation.
import { $ } from "./dom.js";
import { runForm } from "./settings.js";

runForm($("#evaluation-form"));
