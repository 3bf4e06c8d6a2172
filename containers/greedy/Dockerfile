# The greedy baseline. greedy is under the GPL.
ARG BASE
ARG CODE
FROM $CODE AS code

FROM $BASE AS greedy
RUN install-pypi -r greedy.in
COPY --from=code / /
