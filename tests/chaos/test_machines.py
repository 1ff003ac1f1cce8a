"""One job across two real workers, which loses a machine and goes on with a third."""

import pytest

from tests.chaos.machines import ON_TWO, STEPS, two_workers
from tests.support.rest import loss_of_model

pytestmark = pytest.mark.slow


def test_a_job_on_two_machines_outlives_one_of_them_and_learns_what_one_process_does(tmp_path, tiny_model):
    with two_workers(tmp_path, tiny_model.parent) as site:
        rest, job_id = site.rest, site.submit(ON_TWO)
        site.kill_machine(job_id)
        job = rest.succeeded(job_id)
        rest.succeeded(alone := site.submit({}))

        ends = [(item["worker"], item["end_reason"]) for item in site.attempts(job_id)]
        assert sorted(ends) == [("m1", "finished"), ("m1", "member_lost"), ("m2", "lost"), ("m3", "finished")]
        log = rest.log(job_id)
        assert "An attempt failed. m2 sent nothing for 16 seconds." in log
        assert "[machine 2] m3 (10.78.0.4 on fast) reaches the other machines." in log
        assert "[machine 2] Took the checkpoint of step" in log
        assert len(site.losses(job_id)) == STEPS
        assert site.losses(job_id) == pytest.approx(site.losses(alone), rel=1e-3)
        assert job["evaluation"]["tuned"] == pytest.approx(rest.succeeded(alone)["evaluation"]["tuned"], rel=1e-3)
        assert max(job["latest_metrics"][f"machine_speed/{number}"] for number in (1, 2)) == 1
        assert rest.call("GET", f"jobs/{job_id}/machine?machine=2")["results"]
        # Each machine wrote one of them.
        assert len(site.weights(job_id)) == 2
        ours, theirs = (loss_of_model(rest.download(id, tmp_path / id)) for id in (job_id, alone))
        assert ours == pytest.approx(theirs, rel=1e-3)
