//! Times in every form put events in the same order.

use super::*;

/// Whether the first time is later than the second. Any others only share their column.
fn is_later(settings: &str, times: &[&str]) -> Result<bool, DataError> {
    let row = |(at, time): (usize, &&str)| format!("{}\t{at}\t{time}\n", at / 2);
    let rows: String = times.iter().enumerate().map(row).collect();
    // A tie would go one way under some seeds and the other way under others.
    let first_is_held_out = |seed| {
        let sandbox = Sandbox::set(&format!("seed: {seed}, {settings}"));
        Ok::<_, DataError>(sandbox.read(format!("user\titem\ttime\n{rows}"))?.test_items(0) == [0])
    };
    (0..8).try_fold(true, |all, seed| Ok(first_is_held_out(seed)? && all))
}

#[test]
fn each_form_falls_between_the_seconds_around_it() {
    for time in [
        "1706711400",
        "1706711400000",
        "1706711400000000000",
        "1706711400,25",
        "1,706,711,400",
        "1.7067114E9",
        "2024-01-31T14:30:00Z",
        "2024-01-31 16:30:00.123456+02:00",
        "2024-01-31 09:30:00 -0500",
        "2024-01-31T15:30+01[Europe/Paris]",
        "20240131T143000Z",
        "2024/1/31 14:30",
        "31.01.2024, 14:30 Uhr",
        "1/31/24 2:30 PM",
        "January 31st, 2024 at 2:30\u{202f}p.m.",
        "31-Jan-24 14:30",
        "31. Januar 2024 14.30",
        "Wed, 31 Jan 2024 14:30:00 GMT",
        "Wed Jan 31 09:30:00 EST 2024",
        "Wed Jan 31 07:30:00 -0700 2024",
        "Wed Jan 31 15:30:00 +0100 2024",
        "2024年1月31日 14:30",
        "31/Jan/2024:14:30:00 +0000",
    ] {
        assert!(is_later("", &[time, "1706711399"]).unwrap(), "{time}");
        assert!(is_later("", &["1706711401", time]).unwrap(), "{time}");
    }
}

#[test]
fn the_order_of_day_and_month_is_settled_by_the_whole_column_or_the_setting() {
    let dates = ["01/02/2024", "02/01/2024"];
    assert!(is_later("", &[dates[0], dates[1], "13/01/2024"]).unwrap());
    assert!(is_later("", &[dates[1], dates[0], "01/13/2024"]).unwrap());
    assert!(is_later("time_format: dmy", &dates).unwrap());
    assert!(is_later("time_format: mdy", &[dates[1], dates[0]]).unwrap());
    assert!(is_later("time_format: ymd", &["24/01/02", "23/02/03"]).unwrap());
    assert!(is_later("time_format: '%d%m%Y'", &["01022024", "02012024"]).unwrap());
    assert_refused(
        is_later("", &dates),
        "--set data.time_format=dmy or --set data.time_format=mdy",
    );
    assert_refused(is_later("", &["24-01-31", "23-01-30"]), "=dmy or --set data.time_format=ymd");
    let mixed = ["13/01/2024", "01/13/2024"];
    assert_refused(
        is_later("on_bad_row: skip", &mixed),
        "line 3: the date \"01/13/2024\" is month",
    );
    assert_refused(is_later("time_format: dmy", &mixed), "does not fit data.time_format");
}

#[test]
fn midnight_comes_before_noon_and_counts_keep_their_order() {
    assert!(is_later("", &["1/31/2024 1:00 AM", "1/31/2024 12:59 AM"]).unwrap());
    assert!(is_later("", &["1/31/2024 1:00 PM", "1/31/2024 12:59 PM"]).unwrap());
    assert!(is_later("", &["9000000001", "8999999999"]).unwrap());
    assert!(is_later("", &["45322.75", "45322.5"]).unwrap());
}

#[test]
fn what_is_no_time_is_a_bad_row() {
    for time in
        ["2023-02-29", "31/31/2024", "2024-01-31 25:00", "2024-01-31 14:00 PM", "soon", "", "5"]
    {
        assert_refused(is_later("", &["2024-01-01", time]), &format!("line 3: the time {time:?}"));
    }
}
