#!/usr/bin/env nextflow

include { getGivenOptions ; formatHelp ; resolveInputPath } from './modules/options'
include { openOutdir } from './modules/outdir'
include { SIMULATE } from './modules/simulate'
include { COHORT } from './workflows/cohort'
include { PLANNING } from './workflows/planning'

workflow {
    // Nextflow itself leaves a 'true' behind -stub.
    def positional = args - ['true']
    if (params.help.toString().toBoolean()) {
        log.info(formatHelp())
    }
    else if (positional) {
        error("'${positional[0]}' belongs to no option; separate the items of a list by commas")
    }
    else {
        def outdir = resolveInputPath(params.outdir.toString())
        def options = getGivenOptions(params) + [outdir: outdir.toString()]
        def publication = openOutdir(outdir)
        workflow.workDir.resolve('cache').mkdirs()
        ch_options = params.input
            ? channel.of(options)
            : SIMULATE().map { cohort -> options + [input: "${cohort}/scans.csv", surgeries: "${cohort}/surgeries.csv"] }
        COHORT(PLANNING(ch_options, outdir, params.on_gpu_nodes), publication)
    }
}
