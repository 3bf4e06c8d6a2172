include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// A subject's growth between surgeries, and their page.
process GROWTH {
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
    regpipe-growth --threads ${task.cpus}
    """

    stub:
    """
    mkdir -p out/results/sub-${job.label}
    touch out/results/sub-${job.label}/growth.csv out/results/sub-${job.label}/report.html
    for group in ${job.groups.collect { group -> group.name }.join(' ')}; do
        mkdir -p out/batch/results/sub-${job.label}/groups/\$group/solver
        touch out/batch/results/sub-${job.label}/groups/\$group/solver/result.json
    done
    """
}
