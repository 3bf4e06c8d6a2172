# regpipe with torch: the target `cpu` is small, and `cuda` brings the CUDA libraries.
ARG BASE
ARG CODE
FROM $CODE AS code

FROM $BASE AS cpu
# PyPI's torch always brings CUDA. The Python packages that conda-forge's needs still come from requirements.lock.
COPY containers/regpipe/pytorch-cpu.txt /opt/requirements/
RUN without-caches micromamba install -y -q -p /opt/regpipe -c conda-forge --no-deps \
        --file /opt/requirements/pytorch-cpu.txt \
    && install-pypi filelock fsspec networkx sympy tensorboard typing-extensions
COPY --from=code / /

FROM $BASE AS cuda
RUN install-pypi -r torch.in
COPY --from=code / /
