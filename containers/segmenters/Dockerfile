# HD-BET and nnU-Net, without their weights.
ARG BASE
ARG CODE
FROM $CODE AS code

FROM $BASE AS segmenters
# The same layer as in the cuda image, so it is stored once.
RUN install-pypi -r torch.in
RUN install-pypi -r segmenters.in
COPY --from=code / /
