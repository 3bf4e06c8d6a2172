# The Elastix baseline.
ARG BASE
ARG CODE
FROM $CODE AS code

FROM $BASE AS elastix
RUN install-pypi -r elastix.in
COPY --from=code / /
