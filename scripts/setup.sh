# Sourced by the other scripts. `prepare [EXTRA]` makes .venv, installs the checkout into it unless
# that was done for this pyproject.toml, and puts it first on the PATH.

root=$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
export ORT_DISABLE_TELEMETRY=${ORT_DISABLE_TELEMETRY:-1} # ONNX Runtime would report its use.

fail() {
    echo "error: $*" >&2
    exit 1
}

find_python() {
    local name
    for name in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$name" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$name"
            return
        fi
    done
    fail "tunebook needs Python 3.11 or newer. Install it, or name it in \$PYTHON."
}

prepare() {
    local extra=${1:-} python wanted
    local stamp=$venv/installed-${extra:-base}
    # Without pip, an earlier attempt stopped halfway.
    if [ ! -x "$venv/bin/python" ] || [ ! -e "$venv/bin/pip" ]; then
        python=$(find_python) || exit 1
        "$python" -m venv "$venv" || fail "cannot make $venv. On Debian, install python3-venv."
        rm -f "$venv"/installed-*
    fi
    wanted="$root $(cksum <"$root/pyproject.toml")"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing tunebook${extra:+[$extra]} into $venv ..." >&2
        (cd "$root" && "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
            --editable ".${extra:+[$extra]}") || fail "the installation failed; see above."
        echo "$wanted" | tee "$stamp" >"$venv/installed-base"
    fi
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}

# pycuda has no wheels, and pip alone cannot build it without a driver. Call `prepare` first.
prepare_pycuda() {
    local wheel
    python -c 'import pycuda' 2>/dev/null && return
    wheel=$("$root/scripts/build-pycuda" python) &&
        python -m pip install --quiet --disable-pip-version-check "$wheel"
}

# Its one dependency besides NumPy sends telemetry. Call `prepare` first.
prepare_openvino() {
    python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("openvino"))' ||
        python -m pip install --quiet --disable-pip-version-check --no-deps openvino
}

# These can hold NumPy to the kernels of an older CPU, and a peer should race at its best.
free_numpy() {
    unset OPENBLAS_CORETYPE OPENBLAS_L2_SIZE
}
