//! The page of `export -o x.html`, in Chromium. `tests/page/page.test.js` has the checks.

use crate::common::*;
use crate::fixtures::recording::Frame;
use crate::fixtures::shop;

live_tests! {
    the_page_shows_what_the_reports_do: [Program("chromium"), Program("npm"), Downloads],
}

fn the_page_shows_what_the_reports_do() {
    static MARKUP: [Frame; 1] =
        [shop::named(&shop::TAR_FILE, 0x1010, "</script><img src=x onerror=alert(1)><!--\x1b")];
    let dir = TestDir::new();
    dir.write("shop.bin", shop::recording());
    dir.write("markup.bin", shop::recording_with(&[shop::clock_sample(5, 0, &shop::TAR, &MARKUP)]));
    dir.run(
        "cp $PROJECT/tests/golden/v1-waits.bin waits.bin
         [ -d $PROJECT/tests/page/node_modules ] || npm ci --prefix $PROJECT/tests/page
         node --test $PROJECT/tests/page/page.test.js",
    );
}
