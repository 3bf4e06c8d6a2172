include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// Lists the files that the sheets name.
process SURVEY {
    tag "${job.tag}"
    label 'process_single'
    // PLAN gives the same warnings.
    debug false
    container { getImageName(job.image ?: 'cpu') }
    errorStrategy { selectErrorStrategy(task, job) }

    input:
    tuple val(job), path(files, stageAs: 'inputs/?/*'), path(upstream, stageAs: 'upstream/?')
    stdin

    output:
    tuple val(job), path('out'), emit: done

    script:
    """
    regpipe-survey --threads ${task.cpus}
    """

    stub:
    // Not a stub, because the workflow depends on its output.
    """
    regpipe-survey
    """
}
