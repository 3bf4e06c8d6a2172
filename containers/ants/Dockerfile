# ANTs, for its baseline and for Atropos. antspyx caps numpy and scipy, so it has an environment of its own.
ARG BASE
ARG CODE
FROM $CODE AS code

FROM $BASE AS ants
COPY --from=code / /
RUN regpipe install-tools ants
