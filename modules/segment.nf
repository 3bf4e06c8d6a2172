include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// One session's brain or tumor mask, by HD-BET, HD-GLIO or nnU-Net.
process SEGMENT {
    tag "${job.tag}"
    label 'process_medium'
    label 'process_gpu'
    container { getImageName(job.image ?: 'cpu') }
    errorStrategy { selectErrorStrategy(task, job) }

    input:
    tuple val(job), path(files, stageAs: 'inputs/?/*'), path(upstream, stageAs: 'upstream/?')
    stdin

    output:
    tuple val(job), path('out'), emit: done

    script:
    """
    regpipe-segment --threads ${task.cpus}
    """

    stub:
    """
    mkdir -p out/intermediate
    """
}
