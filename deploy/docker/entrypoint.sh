#!/bin/sh
# `docker run perfd [FLAGS]` runs `perfd serve [FLAGS]`. You can also name any other perfd command.
case "${1-}" in
  --version) ;;
  "" | -*) set -- serve "$@" ;;
esac
exec perfd "$@"
