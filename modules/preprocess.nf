include { getImageName } from './images'
include { selectErrorStrategy } from './tasks'

// One session's contrasts, brain mask, bias field and fit to ICBM.
process PREPROCESS {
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
    regpipe-preprocess --threads ${task.cpus}
    """

    stub:
    """
    mkdir -p out/results/sub-${job.tag.replace(' ', '/ses-')}/anat
    cd out/results/*/*/anat
    touch ${job.files.keySet().join(' ')}
    """
}
