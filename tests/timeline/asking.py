"""Questions to a job's timeline."""

import etreplay
from etreplay.jobs.timeline import job_accounts
from etreplay.timeline.explain import explain
from etreplay.trace.job import open_job


def explained(path, **factors):
    return explain([each.profile for each in job_accounts(open_job(path))], factors).explanation


def predicted_ms(path, factors):
    return etreplay.load(path).what_if(factors).predicted_ms
