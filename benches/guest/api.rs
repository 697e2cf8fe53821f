//! One sandbox at a time, through the API.

use benchmarks::{Sample, Suite};
use serde_json::Value;

use crate::daemon::{Client, Daemon};

pub fn measure(suite: &mut Suite) {
    measure_first_call(suite, "api_first_command", "base", Client::run_true);
    measure_first_call(suite, "interpreter_first_result", "code-interpreter-v1", Client::add_one_and_one);
    measure_commands(suite, "exec_round_trip", 1);
    // Long enough to include the history's writes, which come in batches.
    measure_commands(suite, "exec_200", 200);
}

/// `count` commands, one after another, in a sandbox that runs already.
fn measure_commands(suite: &mut Suite, name: &str, count: usize) {
    suite.measure(name, || {
        let daemon = Daemon::start();
        let mut client = daemon.client();
        let sandbox = client.create("base");
        move || {
            // The closure owns the daemon, so that it serves every run.
            let _daemon = &daemon;
            let sample = Sample::start();
            for _ in 0..count {
                client.run_true(&sandbox);
            }
            sample.stop()
        }
    });
}

/// From the request to create a sandbox until `call` has returned.
fn measure_first_call(suite: &mut Suite, name: &str, template: &str, call: fn(&mut Client, &Value)) {
    suite.measure(name, || {
        let daemon = Daemon::start();
        let mut client = daemon.client();
        move || {
            // The closure owns the daemon, so that it serves every run.
            let _daemon = &daemon;
            let mut sample = Sample::start();
            let sandbox = client.create(template);
            sample.phase("create");
            call(&mut client, &sandbox);
            sample.phase("command");
            sample.count_exits();
            client.kill(&sandbox);
            sample
        }
    });
}
