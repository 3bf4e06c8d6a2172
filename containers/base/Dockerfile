# What all images share: Python, and regpipe's dependencies except torch and tensorboard.
ARG DEBIAN=debian:bookworm-slim

FROM $DEBIAN AS system
# Nextflow measures tasks with ps.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates procps \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -m 1777 /cache

# Debian packages neither installer. micromamba's own image has no short name that podman knows.
FROM system AS installers
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/bootstrap \
    && /opt/bootstrap/bin/pip install --no-cache-dir py-rattler==0.30.0 uv==0.14.0
COPY containers/base/fetch_micromamba.py /
RUN /opt/bootstrap/bin/python /fetch_micromamba.py /opt/bootstrap

# A stage of its own, so that only a change of dependencies in pyproject.toml rebuilds the images.
FROM installers AS requirements
COPY containers/base/split_requirements.py pyproject.toml requirements.lock /source/
RUN python3 /source/split_requirements.py /source /opt/requirements

FROM system AS base
COPY --from=installers /opt/bootstrap/bin/micromamba /opt/bootstrap/bin/uv /usr/local/bin/
# Tasks cannot write bytecode, and it must stay valid when a conversion changes time stamps. Their user has no name
# and no home: caches go to /cache, where the pipeline mounts a directory that they share.
ENV PATH=/opt/regpipe/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LANG=C.UTF-8 \
    UV_NO_CACHE=1 \
    UV_COMPILE_BYTECODE=1 \
    PYC_INVALIDATION_MODE=UNCHECKED_HASH \
    PYTHONNOUSERSITE=1 \
    REGPIPE_TOOLS_DIR=/opt/tools \
    USER=regpipe \
    XDG_CACHE_HOME=/cache \
    NUMBA_CACHE_DIR=/cache/numba \
    MPLCONFIGDIR=/cache/matplotlib \
    CUDA_CACHE_PATH=/cache/cuda
COPY containers/base/install-pypi containers/base/without-caches /usr/local/bin/
COPY containers/base/python.txt /opt/requirements/
COPY --from=requirements /opt/requirements /opt/requirements
RUN without-caches micromamba create -y -q -p /opt/regpipe -c conda-forge --no-deps \
        --file /opt/requirements/python.txt \
    && python3 -m compileall -qf -x /tests/ --invalidation-mode unchecked-hash /opt/regpipe/lib/python3.* \
    && install-pypi -r core.in
