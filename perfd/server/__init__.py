"""The daemon. The only package that imports FastAPI, pydantic and uvicorn."""
