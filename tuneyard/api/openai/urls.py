from django.urls import path, re_path

from tuneyard.api.openai import base, chat, models

urlpatterns = [
    path("chat/completions", chat.ChatCompletions.as_view()),
    path("models", models.Models.as_view()),
    path("models/<path:name>", models.OneModel.as_view()),
    re_path("", base.NoSuchRoute.as_view()),
]
