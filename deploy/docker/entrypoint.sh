#!/bin/sh
# `docker run perfd [FLAGS]` is `perfd serve [FLAGS]`. Any other command of perfd can be named.
case "${1-}" in
  --version) ;;
  "" | -*) set -- serve "$@" ;;
esac
exec perfd "$@"
