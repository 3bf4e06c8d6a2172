include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// A batch of one subject's groups, with one method.
process REGISTER {
    tag "${job.tag}"
    label 'process_series'
    ext session_count: { job.session_count }, group_count: { job.groups.size() }, preset: { job.options.preset }
    container { getImageName(job.image ?: 'cpu') }
    errorStrategy { selectErrorStrategy(task, job) }

    input:
    tuple val(job), path(files, stageAs: 'inputs/?/*'), path(upstream, stageAs: 'upstream/?')
    stdin

    output:
    tuple val(job), path('out'), emit: done

    script:
    """
    regpipe-register --threads ${task.cpus}
    """

    stub:
    """
    for group in ${job.groups.collect { group -> group.name }.join(' ')}; do
        mkdir -p out/results/sub-${job.label}/groups/\$group/${job.method}
        touch out/results/sub-${job.label}/groups/\$group/${job.method}/result.json
    done
    mkdir out/intermediate
    echo '{"failed": {}}' > out/intermediate/batch.json
    """
}
