include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// One space for a subject's sessions, and the groups of those that pass the quality checks.
process ALIGN {
    tag "${job.tag}"
    label 'process_series'
    ext session_count: { job.session_count }
    container { getImageName(job.image ?: 'cpu') }
    errorStrategy { selectErrorStrategy(task, job) }

    input:
    tuple val(job), path(files, stageAs: 'inputs/?/*'), path(upstream, stageAs: 'upstream/?')
    stdin

    output:
    tuple val(job), path('out'), emit: done

    script:
    """
    regpipe-align --threads ${task.cpus}
    """

    stub:
    """
    mkdir -p out/intermediate/subjects
    cat > out/intermediate/subjects/${job.label}.json
    """
}
