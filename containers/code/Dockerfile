# The files of the regpipe package alone, which every image adds after its other dependencies.
ARG BASE
FROM $BASE AS installed
COPY . /source
RUN install-pypi --no-deps --prefix /package /source

FROM scratch AS code
COPY --from=installed /package /opt/regpipe
