// The names that containers/build gives the images.
def getImageName(image) {
    if (!workflow.containerEngine) {
        return null
    }
    def version = workflow.manifest.version
    def fromFile = workflow.containerEngine in ['apptainer', 'singularity'] && !params.registry
    def directory = file((params.image_dir ?: "${projectDir}/images").toString(), glob: false)
    def registry = (params.registry ?: 'localhost').toString().replaceAll('/+$', '')
    fromFile ? "${directory}/regpipe-${image}-${version}.sif" : "${registry}/regpipe-${image}:${version}"
}

// Before any job is sent. Only local images can be looked for.
def checkImages(images) {
    def engine = workflow.containerEngine
    def missing = !engine || params.registry ? [] : images.findAll { image ->
        def name = getImageName(image).toString()
        engine in ['docker', 'podman'] ? [engine, 'image', 'inspect', '--format', '{{.Id}}', name].execute().waitFor() != 0 : !file(name, glob: false).exists()
    }
    if (missing) {
        def options = engine in ['docker', 'podman'] ? "--engine ${engine}" : "--apptainer ${file(getImageName('cpu'), glob: false).parent}"
        error("Not found: ${missing.collect { image -> getImageName(image) }.join(', ')}\nIn regpipe's repository, run: containers/build ${options} ${missing.join(' ')}")
    }
}
