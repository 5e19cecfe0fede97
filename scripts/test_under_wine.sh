#!/usr/bin/env bash
# Runs the core's tests on Windows' Python under wine: test_under_wine.sh FOLDER [PYTEST ARGUMENTS]
# FOLDER keeps the Python and the wine prefix from one run to the next.
set -euo pipefail
mkdir -p "$1" && folder=$(realpath "$1") && shift
python=$folder/python
# Python asks WMI for the platform, which crashes wine 8.
export WINEPREFIX=$folder/prefix WINEDEBUG=-all WINEDLLOVERRIDES=wbemprox=d

[ -e "$python/python.exe" ] ||
  micromamba create -q -y -p "$python" --platform win-64 -c conda-forge python=3.12
uv pip install -q --target "$python/Lib/site-packages" --python-version 3.12 \
  --python-platform x86_64-pc-windows-msvc --only-binary :all: \
  -r pyproject.toml --extra all \
  h2 hypothesis pytest pytest-timeout requests-mock responses respx trio trustme
uv pip install -q --target "$python/Lib/site-packages" --no-deps --reinstall .

# Rust extensions import this library, which wine 8 lacks.
shim=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
[ -d "$WINEPREFIX" ] || winecfg -v win10
if [ ! -e "$shim" ]; then
  printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$folder/shim.def"
  ld -m i386pep --shared -e 0 "$folder/shim.def" -o "$shim"
fi

[ $# -gt 0 ] || set -- tests/{rules,http1,net,fetch,test_scenarios.py,test_platforms.py,test_docs.py::test_the_tour}
# Through pipes, since Python under wine cannot always use a Linux file or terminal as its own.
WINEPATH="Z:$python;Z:$python/Library/bin" wine "$python/python.exe" -m pytest "$@" < <(:) 2>&1 | cat
