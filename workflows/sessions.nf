include { PREPROCESS } from '../modules/preprocess'
include { SEGMENT as SEGMENT_BRAIN ; SEGMENT as SEGMENT_TUMOR } from '../modules/segment'
include { toTaskInputs } from '../modules/tasks'
include { TISSUE } from '../modules/tissue'

// A session is [its tag, its plan, the output directories of its steps so far].
def selectTasks(ch_sessions, step) {
    toTaskInputs(ch_sessions.filter { _tag, plan, _outputs -> plan.jobs[step] }.map { _tag, plan, outputs -> [plan.jobs[step], outputs] })
}

// The sessions that finished a step, and those that did not need it.
def joinStep(ch_sessions, step, ch_done, keep_failed) {
    ch_sessions
        .filter { _tag, plan, _outputs -> plan.jobs[step] }
        .join(ch_done.map { job, output -> [job.tag, output] }, remainder: keep_failed)
        .map { tag, plan, outputs, output -> [tag, plan, output ? outputs + [output] : outputs] }
        .mix(ch_sessions.filter { _tag, plan, _outputs -> !plan.jobs[step] })
}

workflow SESSIONS {
    take:
    ch_plan

    main:
    ch_raw = ch_plan.flatMap { plan -> plan.sessions.collect { session -> [session.tag, session, []] } }
    ch_brains = joinStep(ch_raw, 'brain', selectTasks(ch_raw, 'brain') | SEGMENT_BRAIN, false)
    ch_tumors = joinStep(ch_brains, 'tumor', selectTasks(ch_brains, 'tumor') | SEGMENT_TUMOR, false)
    ch_normalized = joinStep(ch_tumors, 'preprocess', selectTasks(ch_tumors, 'preprocess') | PREPROCESS, false)
    // Registration does not need tissue labels, so a session continues even if that step failed.
    ch_labeled = joinStep(ch_normalized, 'tissue', selectTasks(ch_normalized, 'tissue') | TISSUE, true)

    // A subject continues as soon as its own sessions are ready. If one failed, the others continue last.
    ch_series = ch_labeled
        .map { tag, plan, outputs -> [groupKey(plan.label, plan.session_count), [tag: tag, outputs: outputs]] }
        .groupTuple(remainder: true)
        .map { key, sessions -> [key.getGroupTarget(), sessions.toSorted { session -> session.tag }.collectMany { session -> session.outputs }] }

    ch_done = PREPROCESS.out.done.mix(TISSUE.out.done)

    emit:
    ch_series // [subject's label, its sessions' output directories]
    ch_done
}
