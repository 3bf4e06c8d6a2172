# FSL's FAST. FSL's license allows no commercial use, so this is built only on request.
ARG BASE
ARG CODE
FROM $CODE AS code

FROM $BASE AS fsl
ARG FSL_CHANNEL
RUN without-caches micromamba create -y -q -p /opt/fsl -c "$FSL_CHANNEL" -c conda-forge fsl-fast4=2111.3
RUN install-pypi -r fsl.in
# Last on the path, so that a Python of FSL never shadows the one with regpipe.
ENV FSLDIR=/opt/fsl FSLOUTPUTTYPE=NIFTI_GZ PATH=$PATH:/opt/fsl/bin
COPY --from=code / /
