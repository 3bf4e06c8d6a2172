include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// One network's weights, from the training subjects.
process TRAIN {
    tag "${job.tag}"
    label 'process_long'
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
    regpipe-train --threads ${task.cpus}
    """

    stub:
    """
    mkdir -p out/results/training/${job.method}
    touch out/results/training/${job.method}/weights.safetensors
    """
}
