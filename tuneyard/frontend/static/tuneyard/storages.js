import { offerNewStorage } from "./storage-dialog.js";

offerNewStorage(() => location.reload());
