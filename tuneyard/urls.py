from django.contrib import admin
from django.urls import include, path

urlpatterns = [
    path("admin/", admin.site.urls),
    path("", include("tuneyard.api.urls")),
    path("", include("tuneyard.frontend.urls")),
]
