# HD-GLIO, without its weights. It needs the first nnU-Net, so it has an environment of its own.
ARG BASE
ARG CODE
FROM $CODE AS code

FROM $BASE AS hd-glio
COPY --from=code / /
RUN regpipe install-tools hd-glio
