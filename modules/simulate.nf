include { getImageName } from './images'

// The test profile's cohort.
process SIMULATE {
    label 'process_low'
    container { getImageName('cpu') }

    output:
    path 'cohort', emit: cohort

    script:
    """
    python3 -m regpipe simulate --out cohort --patients 2 > /dev/null
    """

    stub:
    // Not a stub, because the workflow depends on its output.
    """
    python3 -m regpipe simulate --out cohort --patients 2 > /dev/null
    """
}
