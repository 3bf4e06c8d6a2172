// Which files of the output directory are the pipeline's, and which run may change them.
// It includes nothing: Nextflow 25.04 fails on a module that has includes if two scripts include it.

// The state of one run's publishing. `recorded` are the relative paths that any run published, by their first component.
def openOutdir(outdir) {
    checkOutdir(outdir)
    def publication = [outdir: outdir, lock: lockOutdir(outdir), recorded: [:], published: [].toSet()]
    def record = getRecordPath(outdir)
    def names = record.exists() ? record.readLines('UTF-8') : listUnrecordedOutputs(outdir)
    names.findAll { name -> name && !name.startsWith('/') && !name.tokenize('/').contains('..') }.each { name ->
        getRecordedNames(publication, name) << name
    }
    saveRecord(publication)
    publication
}

def getRecordPath(outdir) {
    outdir.resolve('.regpipe-published')
}

// The recorded names that share the first component of `name`.
def getRecordedNames(publication, name) {
    publication.recorded.computeIfAbsent(name.tokenize('/')[0]) { _key -> [].toSet() }
}

// Before the files are written, so that the record is complete after a kill.
def recordNames(publication, names) {
    def added = names.findAll { name -> getRecordedNames(publication, name).add(name) }
    if (added) {
        getRecordPath(publication.outdir).append(added.collect { name -> "${name}\n" }.join(), 'UTF-8')
    }
}

def saveRecord(publication) {
    def record = getRecordPath(publication.outdir)
    def temporary_path = record.resolveSibling("${record.name}.part")
    temporary_path.setText(publication.recorded.values().flatten().sort().collect { name -> "${name}\n" }.join(), 'UTF-8')
    java.nio.file.Files.move(temporary_path, record, java.nio.file.StandardCopyOption.ATOMIC_MOVE)
}

// 0.1.0 kept no record, so its outputs are recognized by name.
def listUnrecordedOutputs(outdir) {
    def scan_files = 'scan[0-9]*_{to_mean,from_mean,warped,warped_brain,warped_tumor,jacobian,log_jacobian,unmatched,infiltration,image}.nii.gz'
    def result_files = ['{result.json,interval.json,mean.nii.gz,metrics.csv,growth.csv,report.html}', scan_files]
    def patterns = [
        '{dataset_description.json,participants.tsv,report.html,groups.csv,groups_left_out.csv,split.csv,metrics.csv,growth.csv,failed.csv}',
        'comparison/{summary.md,summary.tex,summary.csv,per_group.csv,per_patient.csv,tests.csv,failures.csv,accuracy.png,deformation.png,tumor_change.png}',
        'pipeline_info/versions.yml',
        'training/*/weights.safetensors',
        'training/*/tensorboard/*/*',
        'sub-*/{alignment.json,growth.csv,report.html,sub-*_sessions.tsv}',
        'sub-*/ses-*/anat/sub-*_ses-*_{desc-*,ce-gd_desc-*,space-MNI152NLin2009aSym_*,label-*_mask.*,dseg.*,visit.json}',
    ] + result_files.collectMany { names -> ["sub-*/groups/*/*/${names}", "sub-*/intervals/*/${names}"] }
    def paths = patterns.collectMany { pattern -> listMatches(outdir, pattern) } + [outdir.resolve('.bidsignore')]
    paths.findAll { path -> path.isFile() }.collect { path -> outdir.relativize(path).toString() }
}

// The lock ends with the process. The caller keeps the returned channel, since garbage collection would close it.
def lockOutdir(outdir) {
    outdir.mkdirs()
    def path = outdir.resolve('.regpipe-run-lock')
    def lock_channel = java.nio.channels.FileChannel.open(path, java.nio.file.StandardOpenOption.CREATE, java.nio.file.StandardOpenOption.WRITE)
    if (!tryLock(lock_channel) || !path.exists()) {
        error("--outdir: another run is writing to ${outdir}; wait for it, or choose another directory")
    }
    path.toFile().deleteOnExit()
    lock_channel
}

// A mount without locks, such as Lustre's noflock, must remain writable.
def tryLock(lock_channel) {
    try {
        return lock_channel.tryLock() != null
    }
    catch (java.io.IOException _error) {
        return true
    }
}

// Reject a directory where publishing would overwrite the user's work. An image that is newer than its sidecar was edited.
def checkOutdir(outdir) {
    def description = outdir.resolve('dataset_description.json')
    def is_own_output = description.exists() && description.text.contains('"Name": "regpipe results"')
    def conflicts = is_own_output ? [] : listMatches(outdir, '{dataset_description.json,participants.tsv,report.html,groups.csv,groups_left_out.csv,split.csv,metrics.csv,growth.csv,quality.csv,failed.csv,comparison,study,training,sub-*}')
    if (conflicts) {
        error("--outdir: ${conflicts[0]} is not from this pipeline, and could be overwritten; choose an empty directory")
    }
    if (workflow.stubRun && listMatches(outdir, 'sub-*/alignment.json')) {
        error("--outdir: ${outdir} holds real results, which stubs would overwrite")
    }
    def edited = listMatches(outdir, 'sub-*/ses-*/anat/*.nii.gz').findAll { image ->
        def sidecar = image.resolveSibling(image.name.replace('.nii.gz', '.json'))
        sidecar.exists() && image.lastModified() > sidecar.lastModified() + 2000
    }
    if (edited) {
        error(
            "These files were edited, and would be overwritten. Move them away; a mask on its scan's grid is used from ${outdir}/corrections/.\n${edited.join('\n')}"
        )
    }
}

// A copy and not a hard link, through which an edit would reach the cached task and every other output directory.
def copyAtomically(source, target) {
    def temporary_path = getTemporaryPath(target)
    java.nio.file.Files.createDirectories(target.parent.exists() ? target.parent.toRealPath() : target.parent)
    temporary_path.delete()
    java.nio.file.Files.copy(source, temporary_path)
    temporary_path.setLastModified(source.lastModified())
    java.nio.file.Files.move(temporary_path, target, java.nio.file.StandardCopyOption.ATOMIC_MOVE)
}

def getTemporaryPath(target) {
    target.resolveSibling(".${target.name}.part")
}

// The paths that match a glob within a directory, whose own name may contain any character.
def listMatches(directory, pattern) {
    pattern.tokenize('/').inject([directory]) { parents, part ->
        parents.findAll { parent -> parent.isDirectory() }.collectMany { parent ->
            java.nio.file.Files.newDirectoryStream(parent, part).withCloseable { entries -> entries.toList() }
        }
    }.findAll { path -> !path.name.startsWith('.') }.sort()
}
