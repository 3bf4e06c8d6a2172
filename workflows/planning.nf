include { checkImages } from '../modules/images'
include { resolveInputPath } from '../modules/options'
include { copyAtomically ; listMatches } from '../modules/outdir'
include { PLAN } from '../modules/plan'
include { SURVEY } from '../modules/survey'
include { toTaskInputs ; readTaskOutput } from '../modules/tasks'
include { setLocalThreadCounts } from '../modules/threads'

// The files that options name are read by their own paths. They are staged so that containers see them, and -resume sees an edit.
def buildSurveyJob(options) {
    def files = options.subMap(['input', 'surgeries', 'atlas', 'models', 'tumor_model']).collectEntries { name, path -> [name, resolveInputPath(path).toString()] }
    def weights = (options.weights ?: '').tokenize(',').collect { path -> resolveInputPath(path).toString() }
    [
        options: options + files + (weights ? [weights: weights.join(',')] : [:]),
        files: files + weights.collectEntries { path -> [path, path] },
        // A directory's time stamp does not show a change deep inside it, so SURVEY always reads one. PLAN gets its digest.
        dataset: file(files.input, glob: false).isDirectory() ? "${workflow.sessionId} ${workflow.runName}".toString() : null,
    ]
}

// The tables that SURVEY derived from a public collection are the user's to edit, so no run replaces or supersedes them.
def publishDerivedTables(directory, names, outdir) {
    names.findAll { name -> !outdir.resolve(name).exists() }.each { name -> copyAtomically(directory.resolve(name), outdir.resolve(name)) }
    if (names) {
        log.info("Derived tables, to check and edit (existing ones are kept, and not read): ${names.collect { name -> outdir.resolve(name) }.join(', ')}")
    }
}

def getRealPath(name) {
    def path = file(name, glob: false)
    path.exists() && path.canRead() ? path.toRealPath().toString() : null
}

// A task in a container cannot look for the files that a samplesheet names, so SURVEY lists them and Nextflow looks.
workflow PLANNING {
    take:
    ch_options // the options that were set, as text
    outdir
    on_gpu_nodes

    main:
    checkImages(['cpu'])
    toTaskInputs(ch_options.map { options -> [buildSurveyJob(options) + [tag: 'sheets'], []] }) | SURVEY
    ch_jobs = SURVEY.out.done.map { job, directory ->
        def survey = readTaskOutput(directory, 'survey')
        publishDerivedTables(directory.resolve('intermediate'), survey.tables, outdir)
        def seen = [
            dataset: survey.digest,
            real_paths: survey.paths.collectEntries { name -> [name, getRealPath(name)] },
            corrections: listMatches(outdir, 'corrections/*').collect { path -> path.toString() },
        ]
        [job + seen + [tag: 'cohort', outdir: outdir.toString(), on_gpu_nodes: on_gpu_nodes, in_containers: workflow.containerEngine != null], []]
    }
    toTaskInputs(ch_jobs) | PLAN
    ch_plan = PLAN.out.done.map { _job, directory ->
        def plan = readTaskOutput(directory, 'plan')
        checkImages(plan.images)
        setLocalThreadCounts(plan)
        plan + [directory: directory]
    }

    emit:
    ch_plan
}
