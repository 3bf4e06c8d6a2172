def readOptionSchema() {
    new groovy.json.JsonSlurper().parseText(file("${projectDir}/nextflow_schema.json", glob: false).text).properties
}

def formatHelp() {
    def lines = readOptionSchema().collect { name, option ->
        def choices = option['enum'] ? " (${option['enum'].join(' | ')})" : ''
        "  --${name.padRight(22)} ${option.description}${choices}" + (option['default'] ? " [${option['default']}]" : '')
    }
    def profiles = ['', 'Profiles, which combine: docker, podman, apptainer, singularity, slurm, gpu, test']
    (['Usage: nextflow run . --input scans.csv --surgeries surgeries.csv --outdir results', ''] + lines + profiles).join('\n')
}

// The options that were set, as text; regpipe-plan checks their values.
def getGivenOptions(options) {
    // Nextflow accepts any option, so a misspelled --surgeries would quietly change the groups.
    def known = readOptionSchema().keySet()
    def unknown = workflow.commandLine.replaceAll("'[^']*'", '').findAll('(?<=\\s--)[\\w-]+') - known
    if (workflow.commandLine.contains('-params-file')) {
        unknown += options.keySet().toList() - known - ['on_slurm', 'on_gpu_nodes', 'simulated', 'started']
    }
    if (unknown) {
        error("--${unknown[0]}: no such option; --help lists them")
    }
    if (!options.input && !options.simulated) {
        error('--input: a samplesheet, a BIDS dataset or a public collection is needed; --help lists the options')
    }
    known.findAll { name -> name != 'help' && options[name] != null }.collectEntries { name -> [name, options[name].toString()] }
}

// The path as a container sees it. A link to a file is not resolved, since a samplesheet's paths are relative to that.
def resolveInputPath(name) {
    def path = file(name, glob: false)
    path.isDirectory() ? path.toRealPath() : path.parent.exists() ? path.parent.toRealPath().resolve(path.name) : path
}
