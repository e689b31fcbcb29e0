#!/bin/sh
# Unpacks the distribution's Prometheus into the folder $1, unless one is installed already.
# Needs no root and changes nothing else. Without apt, the tests that need it are skipped.
command -v prometheus >/dev/null && command -v promtool >/dev/null && exit 0
target=$(cd "$1" && pwd) && scratch=$(mktemp -d) && cd "$scratch" || exit 1
trap 'rm -rf "$scratch"' EXIT
mkdir -p lists/partial cache
apt="apt-get -qq -o Dir::State::Lists=$scratch/lists -o Dir::Cache=$scratch/cache -o APT::Sandbox::User=$(id -un)"
if command -v apt-get >/dev/null && $apt update 2>/dev/null && $apt download prometheus; then
  $apt download promtool 2>/dev/null # a package of its own in newer releases
  for package in *.deb; do dpkg-deb --extract "$package" root; done
  cp root/usr/bin/prometheus root/usr/bin/promtool "$target" && exit 0
fi
echo "Prometheus was not found and could not be fetched: the tests that need it will be skipped." >&2
