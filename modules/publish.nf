// Replaces publishDir, whose copies are not atomic. `publication` is what `openOutdir` returns.

include { copyAtomically ; getRecordedNames ; getTemporaryPath ; recordNames ; saveRecord } from './outdir'

// An earlier run's failures and page would describe files that this run replaces.
def startPublishing(publication, plan) {
    ['failed.csv', 'report.html'].collectMany { name -> getRecordedNames(publication, name) }.each { name -> publication.outdir.resolve(name).delete() }
    def subjects = plan.subjects.findAll { subject -> subject.split }.collect { subject -> "sub-${subject.job.label}".toString() }
    publication.recorded.keySet().findAll { name -> name.startsWith('sub-') && !(name in subjects) }.each { subject ->
        supersedeResults(publication, getRecordedNames(publication, subject))
    }
    def split = plan.directory.resolve('results/split.csv')
    if (split.exists() && !hasSameContent(split, publication.outdir.resolve('split.csv'))) {
        supersedeResults(publication, ['split.csv', 'training'].collectMany { name -> getRecordedNames(publication, name) })
    }
}

// Each file appears atomically. A JSON file marks others as complete, so it is deleted first and written last.
def publishResults(publication, directory) {
    def results = directory.resolve('results')
    def outdir = publication.outdir
    def names = []
    if (results.exists()) {
        results.eachFileRecurse(groovy.io.FileType.FILES) { source -> names << results.relativize(source).toString() }
    }
    // A user's file at the path of an output is moved aside.
    supersedeFiles(publication, names.findAll { name -> !(name in getRecordedNames(publication, name)) })
    def changed = names.find { name -> isPreprocessed(name) && !hasSameContent(results.resolve(name), outdir.resolve(name)) }
    if (changed) {
        supersedeResults(publication, getRecordedNames(publication, changed).findAll { name -> !isPreprocessed(name) })
    }
    recordNames(publication, names)
    publication.published.addAll(names)
    if (!names.every { name -> hasSameTimestamp(results.resolve(name), outdir.resolve(name)) }) {
        // Except the description, by which `checkOutdir` recognizes the pipeline's own directory.
        def first = names.findAll { name -> name == 'dataset_description.json' }
        def last = (names - first).findAll { name -> name.endsWith('.json') }
        last.each { name -> outdir.resolve(name).delete() }
        (first + (names - first - last) + last).each { name -> copyAtomically(results.resolve(name), outdir.resolve(name)) }
    }
}

// Supersedes what this run did not publish, except other methods' weights, and their results for unchanged `groups`.
def finishPublishing(publication, plan, groups) {
    def methods = plan.methods.collect { method -> method.job.method }
    def trained = plan.methods.findAll { method -> method.training }.collect { method -> method.job.method }
    def stale = publication.recorded.values().collectMany { names ->
        def unpublished = names.findAll { name -> !(name in publication.published) }
        def lost_inputs = unpublished.any { name -> isPreprocessed(name) }
        unpublished.findAll { name ->
            def parts = name.tokenize('/')
            def is_other_training = name == 'split.csv' || (parts[0] == 'training' && !(parts[1] in trained))
            def is_other_result = parts[1] == 'groups' && parts[2] in groups && !(parts[3] in methods) && !lost_inputs
            !is_other_training && !is_other_result
        }
    }
    supersedeFiles(publication, stale)
    saveRecord(publication)
}

// Whether a subject's results are computed from this file.
def isPreprocessed(name) {
    name ==~ 'sub-[^/]+/(ses-[^/]+/anat/.*|alignment\\.json|[^/]+_sessions\\.tsv)'
}

def hasSameTimestamp(source, target) {
    target.exists() && target.lastModified() == source.lastModified() && target.size() == source.size()
}

// Compression is not reproducible, so gzip files are compared by their trailer: the content's CRC-32 and size.
def hasSameContent(source, target) {
    if (!target.isFile() || hasSameTimestamp(source, target)) {
        return target.isFile()
    }
    def contents = [source, target].collect { path ->
        path.withInputStream { stream ->
            stream.skip(path.name.endsWith('.gz') ? Math.max(path.size() - 8L, 0L) : 0L)
            stream.readAllBytes()
        }
    }
    java.util.Arrays.equals(contents[0], contents[1])
}

// Supersedes those of `names` that an earlier run published, after the cohort's tables that include them.
def supersedeResults(publication, names) {
    def earlier = names.findAll { name -> !(name in publication.published) }
    if (earlier) {
        supersedeFiles(publication, ['metrics.csv', 'growth.csv', 'training_subjects.csv', 'comparison', 'study'].collectMany { name -> getRecordedNames(publication, name) })
        supersedeFiles(publication, earlier)
    }
}

// Moves files to superseded/<start of this run>/, JSON files first, and deletes the directories that become empty.
def supersedeFiles(publication, names) {
    def outdir = publication.outdir
    def archive = outdir.resolve("superseded/${workflow.start.format(java.time.format.DateTimeFormatter.ofPattern('yyyy-MM-dd_HH-mm-ss'))}")
    names.toSorted { name -> name.endsWith('.json') ? 0 : 1 }.each { name ->
        def path = outdir.resolve(name)
        getTemporaryPath(path).delete()
        if (path.isFile()) {
            archive.resolve(name).parent.mkdirs()
            java.nio.file.Files.move(path, archive.resolve(name))
        }
        if (getRecordedNames(publication, name).remove(name)) {
            deleteEmptyDirectories(path.parent, outdir)
        }
    }
}

def deleteEmptyDirectories(directory, outdir) {
    if (directory != outdir && !directory.isLink() && directory.toFile().delete()) {
        deleteEmptyDirectories(directory.parent, outdir)
    }
}
