"""Renders template strings as HTML, with every interpolated value escaped."""

import base64
import html
import io
from string.templatelib import Template

from PIL import Image


def render_html(template: Template) -> str:
    """Escapes each value of `template`, except a nested template or a list of them."""
    return "".join(
        part if isinstance(part, str) else _render_value(part.value, part.format_spec)
        for part in template
    )


def _render_value(value: object, format_spec: str) -> str:
    if isinstance(value, Template):
        return render_html(value)
    if isinstance(value, list):
        return "".join(_render_value(entry, format_spec) for entry in value)
    return html.escape(format(value, format_spec))


def encode_data_url(image: Image.Image, image_format: str) -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
