include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// Checks the sheets, files, options and tools, and writes the jobs.
process PLAN {
    tag "${job.tag}"
    label 'process_single'
    container { getImageName(job.image ?: 'cpu') }
    errorStrategy { selectErrorStrategy(task, job) }

    input:
    tuple val(job), path(files, stageAs: 'inputs/?/*'), path(upstream, stageAs: 'upstream/?')
    stdin

    output:
    tuple val(job), path('out'), emit: done

    script:
    """
    regpipe-plan --threads ${task.cpus}
    """

    stub:
    // Not a stub, because the workflow depends on its output.
    """
    regpipe-plan
    """
}
