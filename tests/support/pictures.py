"""Small image files, and the ways that rows carry them."""

import base64
import io

from PIL import Image


def picture(colour="red", size=(12, 8), kind="PNG", mode="RGB", **options):
    file = io.BytesIO()
    Image.new(mode, size, colour).save(file, kind, **options)
    return file.getvalue()


def data_url(data, kind="png"):
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
