from django.urls import path
from django.views.generic import RedirectView

from tuneyard.frontend.views import account, audit, datasets, exports, job_form, jobs, reward_trial, sign_in, team

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="jobs")),
    path("favicon.ico", RedirectView.as_view(url="/static/tuneyard/icon.svg")),
    path("sign-in", sign_in.SignIn.as_view(), name="sign-in"),
    path("sign-out", sign_in.SignOut.as_view(), name="sign-out"),
    path("invitations/<token>", team.invitation, name="invitation"),
    path("account", account.account, name="account"),
    path("account/keys", account.create_key, name="create-key"),
    path("account/keys/<id>/revoke", account.revoke_key, name="revoke-key"),
    path("account/secrets/<kind>", account.save_secret, name="save-secret"),
    path("account/password", account.change_password, name="change-password"),
    path("team", team.team, name="team"),
    path("team/switch", team.switch, name="switch-team"),
    path("team/new", team.create, name="create-team"),
    path("team/invitations", team.invite, name="invite"),
    path("team/invitations/<id>/withdraw", team.withdraw, name="withdraw-invitation"),
    path("team/audit", audit.audit_log, name="audit"),
    path("team/members/<int:id>/role", team.change_role, name="change-role"),
    path("team/members/<int:id>/remove", team.remove_member, name="remove-member"),
    path("jobs", jobs.job_list, name="jobs"),
    path("jobs/new", job_form.new_job, name="new-job"),
    path("jobs/new/preflight", job_form.preflight, name="new-job-preflight"),
    path("jobs/new/resources", job_form.part, {"template": "job_form/resources.html"}, name="new-job-resources"),
    path("jobs/new/data", job_form.part, {"template": "job_form/data.html"}, name="new-job-data"),
    path("jobs/new/defaults", job_form.defaults, name="new-job-defaults"),
    path("jobs/new/trial/row", reward_trial.row, name="new-job-trial-row"),
    path("jobs/new/trial/scores", reward_trial.scores, name="new-job-trial-scores"),
    path("jobs/<id>", jobs.job_page, name="job"),
    *(
        path(f"jobs/<id>/{part}", jobs.part, {"template": f"jobs/{part}.html"}, name=f"job-{part}")
        for part in ("heading", "verdict", "progress", "rollouts", "outputs", "exports", "inputs")
    ),
    path("jobs/<id>/exports/new", exports.new_export, name="new-export"),
    path("exports/<id>/row", exports.row, name="export-row"),
    path("exports/<id>/files/<path:name>", exports.file, name="export-file"),
    path("datasets", datasets.dataset_list, name="datasets"),
    path("datasets/<id>", datasets.dataset_page, name="dataset"),
    path("datasets/<id>/progress", datasets.progress, name="dataset-progress"),
    path("datasets/<id>/preview", datasets.preview, name="dataset-preview"),
    path("datasets/<id>/read", datasets.read_again, name="dataset-read"),
    path("datasets/<id>/tokens", datasets.tokens, name="dataset-tokens"),
    path("examples/<name>", datasets.example, name="example"),
]
