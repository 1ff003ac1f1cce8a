from django.urls import path, re_path

from tuneyard.api.training import catalog, futures, sampling, sessions, training
from tuneyard.api.training.base import Constant, NoSuchRoute, NotOffered
from tuneyard.api.training.paths import Purpose

_CHECKPOINT = "training_runs/<run_id>/checkpoints/<path:checkpoint_id>"
_NO_PUBLISHING = "Publishing is not offered: a checkpoint stays in its team. To share it, export it to Hugging Face."
_NO_COPIES = "Copying weights is not offered. Make a run from the checkpoint, and save that."
_NO_UPLOADS = "Uploading an adapter is not offered. Ask the operator to add the merged model as a model folder."

urlpatterns = [
    path("healthz", Constant.as_view(answer={"status": "ok"})),
    path("telemetry", Constant.as_view(answer={"status": "accepted"})),
    path("client/config", Constant.as_view(answer=sessions.CLIENT_CONFIG)),
    path("client/dynamic_config", Constant.as_view()),
    path("get_server_capabilities", sessions.Capabilities.as_view()),
    path("create_session", sessions.CreateSession.as_view()),
    path("session_heartbeat", sessions.Heartbeat.as_view()),
    path("sessions", sessions.Sessions.as_view()),
    path("sessions/search", NotOffered.as_view(message="Searching is not offered. Use list_sessions.")),
    path("sessions/<session_id>", sessions.SessionDetail.as_view()),
    path("sessions/<session_id>/finish", sessions.FinishSession.as_view()),
    path("create_model", training.CreateModel.as_view()),
    path("get_info", training.GetInfo.as_view()),
    path("forward", training.Forward.as_view()),
    path("forward_backward", training.Forward.as_view(backward=True)),
    path("optim_step", training.OptimStep.as_view()),
    path("save_weights", training.SaveWeights.as_view()),
    path("save_weights_for_sampler", training.SaveWeights.as_view(purpose=Purpose.SAMPLER)),
    path("save_weights_external", training.SaveWeights.as_view(purpose=Purpose.EXTERNAL)),
    path("load_weights", training.LoadWeights.as_view()),
    path("unload_model", training.UnloadModel.as_view()),
    path("create_sampling_session", sampling.CreateSampler.as_view()),
    path("samplers/<sampler_id>", sampling.SamplerDetail.as_view()),
    path("asample", sampling.Sample.as_view()),
    path("retrieve_future", futures.RetrieveFuture.as_view()),
    path("training_runs", catalog.Runs.as_view()),
    path("training_runs/<run_id>", catalog.RunDetail.as_view()),
    path("training_runs/<run_id>/checkpoints", catalog.RunCheckpoints.as_view()),
    path("models/<run_id>/checkpoints", catalog.RunCheckpoints.as_view()),
    # First, or a checkpoint named `archive` or `ttl` could not be deleted.
    re_path(
        r"^training_runs/(?P<run_id>[^/]+)/checkpoints/(?P<checkpoint_id>(?:sampler_|external_)?weights/[^/]+)$",
        catalog.CheckpointDetail.as_view(),
    ),
    path(f"{_CHECKPOINT}/archive", catalog.Archive.as_view()),
    path(f"{_CHECKPOINT}/external_weights_urls", catalog.FileUrls.as_view()),
    path(f"{_CHECKPOINT}/ttl", catalog.Ttl.as_view()),
    path(f"{_CHECKPOINT}/publish", NotOffered.as_view(message=_NO_PUBLISHING)),
    path(_CHECKPOINT, catalog.CheckpointDetail.as_view()),
    path("checkpoints", catalog.OwnCheckpoints.as_view()),
    path("checkpoints/search", NotOffered.as_view(message="Searching is not offered. Use list_user_checkpoints.")),
    path("weights_info", catalog.WeightsInfo.as_view()),
    path("copy_weights", NotOffered.as_view(message=_NO_COPIES)),
    path("external_weights_upload_start", NotOffered.as_view(message=_NO_UPLOADS)),
    path("<path:route>", NoSuchRoute.as_view()),
]
