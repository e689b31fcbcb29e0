"""The daemon. It is the only package that imports FastAPI and uvicorn.

`page/` has the files of its page, which the HTML report uses too.
"""

from perfd._compat import forward

forward(__name__)
