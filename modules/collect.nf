include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// The cohort's tables.
process COLLECT {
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
    regpipe-collect --threads ${task.cpus}
    """

    stub:
    """
    mkdir -p out/results
    touch out/results/metrics.csv out/results/growth.csv out/results/quality.csv out/results/failed.csv
    """
}
