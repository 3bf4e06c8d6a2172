# The NiftyReg baseline.
ARG BASE
ARG CODE
FROM $CODE AS code

FROM $BASE AS niftyreg
COPY scripts/niftyreg /opt/scripts/niftyreg
RUN programs=$(without-caches /opt/scripts/niftyreg/install) && ln -s "$programs"/reg_* /usr/local/bin/
COPY --from=code / /
