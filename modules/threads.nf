// Divides the local executor's cores among the tasks that can run at once, for conf/resources.config.
// The counts are properties and not inputs, which -resume would hash.
def setLocalThreadCounts(plan) {
    def executor = nextflow.Global.session.config.executor
    def limit = executor instanceof Map ? executor['$local']?.cpus ?: executor.cpus : null
    def core_count = (limit ?: Runtime.getRuntime().availableProcessors()).toString().toInteger()
    def group_count = plan.subjects.sum { subject -> subject.job.groups.size() } * Math.max(plan.methods.size(), 1)
    [session: plan.sessions.size(), series: group_count].each { kind, task_count ->
        System.setProperty("regpipe.threads.local.${kind}", Math.max(core_count.intdiv(task_count), 1).toString())
    }
}
