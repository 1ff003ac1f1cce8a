"""Many jobs, quickly."""

from copy import copy

from tuneyard.jobs.models import Job
from tuneyard.platform.tokens import new_id


def copies(job_id, count, **changes):
    original, jobs = Job.objects.get(pk=job_id), []
    for _ in range(count):
        jobs.append(job := copy(original))
        job.id = new_id("job")
        for name, value in changes.items():
            setattr(job, name, value)
    return Job.objects.bulk_create(jobs)
