// What all processes share. A job is a map; see regpipe/pipeline/jobs.py.

// From [job, upstream directories] to a process's two inputs. The job goes to standard input, so no shell reads it.
// Nextflow does not hash the Python package, so the job carries the digest of its source.
def toTaskInputs(ch_jobs) {
    // The property caches the digest for the other processes.
    def digest = System.getProperties().computeIfAbsent('regpipe.source_digest') { _key -> computeSourceDigest() }
    def code = [version: workflow.manifest.version, source_digest: digest]
    ch_jobs.multiMap { job, upstream ->
        files: [job, listJobFiles(job), upstream]
        text: groovy.json.JsonOutput.toJson(job + code + [directories: job.session ? hashDirectories(listJobFiles(job)) : null])
    }
}

// As in regpipe/core/version.py. A wheel has the pipeline in regpipe/pipeline/nextflow/.
def computeSourceDigest() {
    def root = (projectDir.resolve('regpipe').isDirectory() ? projectDir.resolve('regpipe') : projectDir.parent.parent).toRealPath()
    def names = []
    root.eachFileRecurse { path ->
        if (path.name ==~ '[^.].*\\.(py|css|html|js|lock|safetensors)') {
            names << root.relativize(path).toString()
        }
    }
    def digest = java.security.MessageDigest.getInstance('SHA-256')
    names.sort().each { name ->
        digest.update("${name}\n".getBytes('UTF-8'))
        digest.update(root.resolve(name).bytes)
    }
    digest.digest().encodeHex().toString()
}

def listJobFiles(job) {
    (job.files ?: [:]).values().collect { name -> file(name, glob: false) }
}

// Nextflow hashes a directory's own time stamp, which does not show a change within a DICOM series or a model.
def hashDirectories(paths) {
    def stamps = []
    paths.findAll { path -> path.isDirectory() }.each { directory ->
        directory.eachFileRecurse { path -> stamps << (path.exists() ? "${path} ${path.size()} ${path.lastModified()}" : "${path}") }
    }
    stamps.sort().join('\n').md5()
}

def readTaskOutput(directory, name) {
    new groovy.json.JsonSlurperClassic().parseText(directory.resolve("intermediate/${name}.json").getText('UTF-8'))
}

// Only a task that was killed, for memory or time, can succeed on a retry. Any other failure is logged and stored
// for the report, and stops only the work that depends on it; `failOnIgnore` puts it in the exit status.
def selectErrorStrategy(task, job) {
    // Nextflow would wait forever for an ignored task that the scheduler rejected, and shows the cause only if it stops.
    if (task.previousException?.message?.startsWith('Error submitting')) {
        return 'terminate'
    }
    def killed = task.exitStatus in (130..145) || task.exitStatus in [104, 175, Integer.MAX_VALUE]
    // Not task.maxRetries, whose getter asks for the error strategy again.
    if (killed && task.attempt <= task.get('maxRetries')) {
        return 'retry'
    }
    def errors = task.workDir?.resolve('.command.err')
    def message = errors?.exists() ? errors.getText('UTF-8') : task.previousException?.message ?: ''
    def step = task.process.tokenize(':').last()
    def record = getFailureDirectory().resolve("${step} ${job.tag}.json")
    def names = job.subMap(['subject', 'session', 'method']) + (job.method ? job.subMap(['groups']) : [:])
    getFailureDirectory().mkdirs()
    record.text = groovy.json.JsonOutput.toJson([step: step, status: task.exitStatus, error: message, path_names: getPathNames(job)] + names)
    log.error("${task.name} failed:\n${message}")
    'ignore'
}

// What failed.csv shows in place of each path that a task's error may contain.
def getPathNames(job) {
    def path_names = [(workflow.workDir.toString()): 'work']
    (job.files ?: [:]).each { name, text ->
        def path = file(text, glob: false)
        [path, path.exists() ? path.toRealPath() : path].each { alias -> path_names.putIfAbsent(alias.toString(), name) }
    }
    path_names
}

def getFailureDirectory() {
    workflow.workDir.resolve("failures/${workflow.sessionId}/${workflow.runName}")
}

def readFailures() {
    def records = getFailureDirectory().exists() ? getFailureDirectory().listFiles().toList().sort() : []
    records.collect { record -> new groovy.json.JsonSlurperClassic().parseText(record.text) }
}
