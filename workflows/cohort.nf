include { ALIGN } from '../modules/align'
include { COLLECT } from '../modules/collect'
include { GROWTH } from '../modules/growth'
include { getImageName } from '../modules/images'
include { startPublishing ; publishResults ; finishPublishing } from '../modules/publish'
include { REGISTER ; REGISTER as REGISTER_LEARNED ; REGISTER as REGISTER_BASELINE } from '../modules/register'
include { REPORT } from '../modules/report'
include { toTaskInputs ; readFailures ; readTaskOutput } from '../modules/tasks'
include { TRAIN } from '../modules/train'
include { SESSIONS } from './sessions'

def formatBatchTag(groups, method) {
    "${groups[0].name} ${method.job.method}".toString()
}

def buildBatches(subject, method, pending_groups) {
    pending_groups.collate(method.batch_size).collect { groups ->
        def size = groups.collect { group -> group.sessions.size() }.max()
        def names = [tag: formatBatchTag(groups, method), label: subject.label, subject: subject.subject]
        [method.kind, method.job + names + [groups: groups, session_count: size], subject.directories]
    }
}

def listIntervalGroups(subject) {
    subject.groups.findAll { group -> group.is_interval }
}

def selectBatches(ch_batches, requested_kind) {
    toTaskInputs(ch_batches.filter { kind, _job, _directories -> kind == requested_kind }.map { _kind, job, directories -> [job, directories] })
}

// A batch continues after a failed group, so Nextflow caches it as a success. Without its exit code, -resume runs it again.
def invalidateIncompleteBatch(directory) {
    if (readTaskOutput(directory, 'batch').failed) {
        directory.resolveSibling('.exitcode').delete()
    }
}

// Tasks finish in any order, but -resume needs a deterministic one.
def collectSorted(ch_done) {
    ch_done
        .map { job, directory -> [tag: job.tag, directory: directory] }
        .toSortedList { a, b -> a.tag <=> b.tag }
        .map { tasks -> [tasks.collect { task -> task.directory }] }
}

// Every job holds only its own subject's rows, so an edit to the samplesheet reruns only the subjects that it touches.
workflow COHORT {
    take:
    ch_plan
    publication

    main:
    SESSIONS(ch_plan)
    ch_planned = ch_plan.flatMap { plan -> plan.subjects.collect { subject -> [subject.job.label, subject] } }
    ch_series = ch_planned.join(SESSIONS.out.ch_series, failOnDuplicate: true)
    toTaskInputs(ch_series.map { label, subject, sessions -> [subject.job, sessions] }) | ALIGN
    ch_subjects = ch_series
        .join(ALIGN.out.done.map { job, directory -> [job.label, directory] })
        .map { label, subject, sessions, aligned ->
            readTaskOutput(aligned, "subjects/${label}") + [split: subject.split, aligned: aligned, directories: sessions + [aligned]]
        }
        .filter { subject -> subject.groups }

    ch_growth = ch_subjects.combine(ch_plan.map { plan -> plan.growth }).map { subject, growth ->
        [growth + subject.subMap(['label', 'subject', 'session_count']) + [tag: subject.label, groups: listIntervalGroups(subject)], subject.directories]
    }
    toTaskInputs(ch_growth) | GROWTH

    // Training waits for every training and validation subject, and never receives a test subject.
    // Its checkpoints lie beside the task directories, so that a retry resumes from them.
    ch_methods = ch_plan.flatMap { plan -> plan.methods }
    ch_training_subjects = ch_subjects.filter { subject -> subject.split != 'test' }.toSortedList { a, b -> a.label <=> b.label }
    ch_training = ch_methods.filter { method -> method.training }.combine(ch_training_subjects.map { subjects -> [subjects] }).map { method, subjects ->
        def splits = subjects.collectEntries { subject -> [subject.subject, subject.split] }
        def directories = subjects.collectMany { subject -> method.training.reads_native_images ? subject.directories : [subject.aligned] }
        [method.training + [splits: splits, run_directory: "${workflow.workDir}/training".toString()], directories]
    }
    toTaskInputs(ch_training) | TRAIN
    ch_trained = ch_methods
        .map { method -> [method.job.method, method] }
        .join(TRAIN.out.done.map { job, directory -> [job.method, directory] })
        .map { name, method, directory ->
            method + [job: method.job + [files: [weights: "${directory}/results/training/${name}/weights.safetensors".toString()]]]
        }

    // The solver's result for a group that is an interval comes from GROWTH. Only if that failed does it need a batch.
    ch_tested = ch_subjects.filter { subject -> subject.split == 'test' }
    ch_reused = ch_tested
        .map { subject -> [subject.label, subject] }
        .join(GROWTH.out.done.map { job, directory -> [job.label, directory] }, remainder: true)
        .filter { _label, subject, _directory -> subject && listIntervalGroups(subject) }
        .combine(ch_methods.filter { method -> method.reuses_growth })
    ch_batches = ch_tested
        .combine(ch_methods.filter { method -> !method.training }.mix(ch_trained))
        .flatMap { subject, method -> buildBatches(subject, method, subject.groups.findAll { group -> !(method.reuses_growth && group.is_interval) }) }
        .mix(ch_reused.flatMap { _label, subject, directory, method -> directory ? [] : buildBatches(subject, method, listIntervalGroups(subject)) })
    selectBatches(ch_batches, 'builtin') | REGISTER
    selectBatches(ch_batches, 'network') | REGISTER_LEARNED
    selectBatches(ch_batches, 'baseline') | REGISTER_BASELINE
    ch_solved = REGISTER.out.done.mix(REGISTER_LEARNED.out.done, REGISTER_BASELINE.out.done)
    ch_solved.subscribe { _job, directory -> invalidateIncompleteBatch(directory) }
    ch_registered = ch_reused
        .filter { _label, _subject, directory, _method -> directory }
        .map { _label, subject, directory, method -> [[tag: formatBatchTag(listIntervalGroups(subject), method)], directory.resolve('batch')] }
        .mix(ch_solved)

    ch_cohort = ch_plan
        .combine(collectSorted(ALIGN.out.done))
        .combine(collectSorted(GROWTH.out.done))
        .combine(collectSorted(ch_registered))
        .map { plan, aligned, growth_outputs, registered ->
            def images = workflow.containerEngine ? plan.images.collect { image -> getImageName(image).toString().replaceFirst('^/.*/', '') } : []
            def versions = [nextflow: workflow.nextflow.version.toString(), images: images]
            [[tag: 'cohort', failures: readFailures(), versions: versions], [plan.directory] + aligned + growth_outputs + registered]
        }
    toTaskInputs(ch_cohort) | COLLECT
    toTaskInputs(COLLECT.out.done.map { _job, directory -> [[tag: 'cohort'], [directory]] }) | REPORT

    // The plan comes first and the summaries last, so that what they list is there.
    // Only a run that got as far as COLLECT's failed.csv knows which earlier outputs are stale.
    ch_plan
        .map { plan ->
            startPublishing(publication, plan)
            [[:], plan.directory]
        }
        .concat(SESSIONS.out.ch_done.mix(ALIGN.out.done, GROWTH.out.done, TRAIN.out.done, ch_registered), COLLECT.out.done, REPORT.out.done)
        .map { _job, directory ->
            publishResults(publication, directory)
            directory.resolve('results/failed.csv')
        }
        .filter { table -> table.exists() }
        .toList()
        .flatMap()
        .combine(ch_plan)
        .combine(ch_subjects.flatMap { subject -> subject.groups }.toList().map { groups -> [groups.collect { group -> group.name }.toSet()] })
        .subscribe { failures, plan, groups ->
            finishPublishing(publication, plan, groups)
            if (failures.countLines() > 1) {
                error("Some results are missing; see ${publication.outdir}/failed.csv")
            }
        }
}
