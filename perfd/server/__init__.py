"""The daemon. The only package that imports FastAPI and uvicorn."""

from perfd._compat import forward

forward(__name__)
