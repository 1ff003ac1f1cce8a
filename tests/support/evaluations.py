"""Evaluations on the server of `support.server`, with its worker's part played here."""

from tuneyard.jobs.generations.validation import validate_generation


def validated_evaluation(member, **spec):
    work_id = member.call("POST", "evaluations", {"models": ["tiny"]} | spec)["id"]
    validate_generation(work_id)
    return work_id


def pretend_evaluation(member, machine, text, **spec):
    """One that has succeeded with three rows. The first model gets none right, and each later one the first two."""
    work_id = validated_evaluation(member, name=text, **spec)
    places = range(len(spec["models"]))
    rows = [
        {"number": number, "line": 10 + number, "prompt": text, "reference": "1"}
        | {"replies": [{"text": text, "score": bool(place and number < 3)} for place in places]}
        for number in (1, 2, 3)
    ]
    differences = [
        {"first": first, "second": second, "change": 0, "interval": [-0.25, 0.25], "verdict": "no_clear_change"}
        | ({} if first else {"change": 2 / 3, "interval": [0.5, 0.75], "verdict": "better"})
        for second in places
        for first in range(second)
    ]
    findings = {"kind": "labels", "metric": "accuracy", "rows": 3, "is_right_or_wrong": True}
    findings |= {"models": [{"scores": {"accuracy": 2 / 3 * bool(place)}} for place in places]}
    run = machine.take(work_id)
    run.report({"type": "evaluated_rows", "rows": rows})
    run.report({"type": "compared", "findings": findings | {"differences": differences}})
    run.commit("result", 0)
    run.finish("succeeded")
    return work_id
