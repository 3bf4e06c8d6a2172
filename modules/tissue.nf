include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// One session's tissue labels.
process TISSUE {
    tag "${job.tag}"
    label 'process_low'
    container { getImageName(job.image ?: 'cpu') }
    errorStrategy { selectErrorStrategy(task, job) }

    input:
    tuple val(job), path(files, stageAs: 'inputs/?/*'), path(upstream, stageAs: 'upstream/?')
    stdin

    output:
    tuple val(job), path('out'), emit: done

    script:
    """
    regpipe-tissue --threads ${task.cpus}
    """

    stub:
    """
    mkdir -p out/results
    """
}
