#!/usr/bin/env bash
# Unpacks Intel's GPU compiler from Debian unstable into the given folder, since a stable release's is too old for BMG.
# It brings its own C library and loader, and changes nothing in the system. It needs Debian, after `apt-get update`.
set -euo pipefail
mkdir -p "$1"/{apt/lists/partial,apt/cache/archives/partial,bin}
cd "$1"

mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] ${mirror:?no Debian mirror is set up} unstable main" >apt/sources.list
touch apt/status
private=(
  -o "Dir::Etc::SourceList=$PWD/apt/sources.list" -o Dir::Etc::SourceParts=/dev/null -o "Dir::Cache=$PWD/apt/cache"
  -o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::State::status=$PWD/apt/status" -o Acquire::Languages=none
)
apt-get "${private[@]}" -qq update
apt-get "${private[@]}" -qq install --download-only --no-install-recommends intel-ocloc libigc2 libigdfcl2
for package in apt/cache/archives/*.deb; do dpkg-deb --extract "$package" .; done
rm -r apt

cat >bin/ocloc <<'END'
#!/bin/sh
usr=$(dirname "$0")/../usr
exec "$usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2" --library-path "$usr/lib/x86_64-linux-gnu" "$usr"/bin/ocloc* "$@"
END
chmod +x bin/ocloc
