from django.urls import path

from tuneyard.api.native import datasets, jobs, resources, uploads

urlpatterns = [
    path("regions", resources.Regions.as_view()),
    path("models", resources.Models.as_view()),
    path("storages", resources.Storages.as_view()),
    path("storages/<str:id>", resources.StorageDetail.as_view()),
    path("datasets", datasets.Datasets.as_view()),
    path("datasets/built-in", datasets.BuiltInDatasets.as_view()),
    path("datasets/<str:id>", datasets.DatasetDetail.as_view()),
    path("datasets/<str:id>/preview", datasets.Preview.as_view()),
    path("datasets/<str:id>/problems", datasets.Problems.as_view()),
    path("datasets/<str:id>/tokens", datasets.Tokens.as_view()),
    path("datasets/<str:id>/copy", datasets.Copy.as_view()),
    path("uploads", uploads.Uploads.as_view()),
    path("uploads/<str:id>", uploads.UploadDetail.as_view()),
    path("uploads/<str:id>/parts/<int:number>", uploads.Part.as_view()),
    path("uploads/<str:id>/complete", uploads.Complete.as_view()),
    path("jobs", jobs.Jobs.as_view()),
    path("jobs/preflight", jobs.QuickPreflight.as_view()),
    path("jobs/<str:id>", jobs.JobDetail.as_view()),
    path("jobs/<str:id>/cancel", jobs.Cancel.as_view()),
    path("jobs/<str:id>/pause", jobs.Pause.as_view()),
    path("jobs/<str:id>/resume", jobs.Resume.as_view()),
    path("jobs/<str:id>/metrics", jobs.Metrics.as_view()),
    path("jobs/<str:id>/events", jobs.Events.as_view()),
    path("jobs/<str:id>/stream", jobs.Stream.as_view()),
    path("jobs/<str:id>/checkpoints", jobs.Checkpoints.as_view()),
    path("jobs/<str:id>/artifacts", jobs.Artifacts.as_view()),
    path("jobs/<str:id>/download", jobs.Download.as_view()),
]
