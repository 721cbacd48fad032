//! The scheduler's process, which also writes the job's figures.

use sparsemill_core::Failure;
use sparsemill_core::job::Seat;
use sparsemill_scheduler::{Event, Process};

use super::Daemon;
use crate::addresses::{self, Door};
use crate::console::{self, JobView};
use crate::plan::describe_mode;
use crate::run_folder::{self, Recorder};
use crate::uplink::{self, Uplink};
use crate::{logging, relay};

pub fn run(daemon: &Daemon) -> Result<(), Failure> {
    let Daemon { args, settings, cluster, ending, .. } = daemon;
    if args.rank.is_some_and(|rank| rank != 0) {
        return Err(Failure::input("a job has one scheduler; leave out --rank"));
    }
    let Door { listener, advertised: address } = addresses::of_scheduler(args, cluster)?;
    if args.supervised {
        run_folder::tidy_before_exit(&args.out, ending);
        uplink::send(&Uplink::Listening(address.clone()));
    } else {
        run_folder::claim(&args.out, settings, ending)?;
    }
    daemon.start_log(&logging::path_of(&args.out, Seat::SCHEDULER))?;
    if !args.supervised {
        console::note(describe_mode(settings));
    }
    tracing::info!("the scheduler listens at {address}");
    let own = Process { seat: Seat::SCHEDULER, pid: std::process::id(), address };
    let (mut recorder, mut view) =
        (Recorder::new(&args.out, Some(own))?, JobView::new(settings.train.epochs));
    let show = |event: Event| {
        if args.supervised {
            uplink::send(&Uplink::Event(event));
            return Ok(());
        }
        view.show(&event)
    };
    relay::run(show, |relay| {
        sparsemill_scheduler::serve(listener, settings, cluster, &mut |event| {
            recorder.record(&event).map(|()| relay(event))
        })
    })
}
